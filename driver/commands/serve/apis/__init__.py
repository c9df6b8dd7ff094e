"""Each API's own shapes. These modules translate, and do no I/O."""
