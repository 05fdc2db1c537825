"""Running many passes in few calls of the model. ``protocol`` defines an executor, and ``registry`` lists them."""
