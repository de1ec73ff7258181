from oneshape.readers.values import TypedFloat as TypedFloat
from oneshape.readers.values import loads as loads
