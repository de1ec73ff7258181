"""Seeded changes to tokens, which run between reading and filling: masking, span corruption and fill-in-the-middle."""
