from oneshape.readers.values import Struct as Struct
