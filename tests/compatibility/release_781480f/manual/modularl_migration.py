from modularl_td3.agents import TD3  # was: from modularl.agents import TD3
