from oneshape.prepare.contents import referenced_digest as referenced_digest
