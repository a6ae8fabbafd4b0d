"""What this folder needs of Dynamo's and autograd's private interfaces."""
