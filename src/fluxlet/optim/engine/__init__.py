"""Running a rule over all of a model's Params, and holding its state."""
