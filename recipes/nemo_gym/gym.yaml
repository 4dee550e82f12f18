# NeMo Gym's config for this folder, once it is copied to resources_servers/rewards.
rewards:
  resources_servers:
    rewards:
      entrypoint: app.py
      domain: math
rewards_agent:
  responses_api_agents:
    simple_agent:
      entrypoint: app.py
      resources_server: {type: resources_servers, name: rewards}
      model_server: {type: responses_api_models, name: policy_model}
rewards_environment:
  environment_servers:
    legacy_agent:
      entrypoint: app.py
      agent_server: {type: responses_api_agents, name: rewards_agent}
