PoolerConfig = dict
