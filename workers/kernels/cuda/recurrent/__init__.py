"""The recurrent layers' kernels, on the paged state that `kernels.recurrence` describes.

flash-linear-attention and mamba_ssm need each state in one piece and the lengths on the host, so these are our own.

A step may write a state over the one that it reads. So each element of a state is read and written by one program
only, with a barrier between the two, as they may fall to different threads.
"""
