"""The predicted class of every stored item, and search by class."""
