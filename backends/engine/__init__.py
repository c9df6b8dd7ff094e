"""The one decoding loop: propose, forward, choose, commit."""
