"""What a frontend spends on a token and on a request, beside Dynamo's."""
