"""What attn_implementation="attnc" runs. Importing its modules imports Transformers."""
