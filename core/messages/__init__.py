"""What a conversation is made of: a message, its parts, its tokens, and the Turns and Steps that messages form."""
