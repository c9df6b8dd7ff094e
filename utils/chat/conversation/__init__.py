"""From a request's messages to the text of a prompt, whatever the template has no place for."""
