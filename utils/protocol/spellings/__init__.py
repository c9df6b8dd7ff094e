"""Other APIs' spellings of a request's fields, rewritten as ours before the request is typed.

A field that carries meaning is either obeyed or refused. A value of the wrong type is left as it
is, so that the typed decoding names it.
"""
