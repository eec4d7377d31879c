"""An assistant's turn beyond plain text: reasoning and tool calls, in the prompt, the grammar and the reply."""
