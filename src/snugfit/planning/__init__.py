"""What training will cost, and the search for the cheapest way. Nothing here imports PyTorch.

shape, configs       a model as the sizes of its matrices
cluster, network     devices and links, and what a collective takes on them
job                  what is asked, and one way to do it
costs, profiled      the time and memory of one block: calculated, or scaled from a profile
footprint            the memory of Snugfit's own trainer
loads, stages        blocks with their communication, summed into pipeline stages
partition, search    the best split of the layers, and the best strategies
schedule             the order in which a pipeline runs its micro-batches
"""
