"""What a model has computed: keys and values, and recurrent state."""
