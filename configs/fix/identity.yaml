name: identity  # a control: the tokenizer without any transformer block
