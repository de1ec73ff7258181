from oneshape.prepare.contents import Note as Note
