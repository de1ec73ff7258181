from oneshape.store.payloads import writing_records as writing_records
