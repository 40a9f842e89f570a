"""Collects the functions that one group of ranks runs."""


class Cases(dict):
    def add(self, function):
        self[function.__name__] = function
        return function
