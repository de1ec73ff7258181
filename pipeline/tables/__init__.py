"""Tables give the planner the sizes of a source's examples, and the collator the examples of planned rows."""
