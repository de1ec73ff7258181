from oneshape.records.record_types import Match as Match
from oneshape.records.record_types import Recogniser as Recogniser
