# Make the demo with: rltrain record results/EXPERT --out demos/Reach.demo
# Training starts no environment. env_settings is for rltrain eval.
behaviors:
  Reach:
    trainer_type: bc
    hyperparameters:
      demo_path: demos/Reach.demo
      batch_size: 128
      learning_rate: 3.0e-3
    network_settings:
      normalize: true
      hidden_units: 64
    max_steps: 300000
    summary_freq: 30000
env_settings:
  env_path: gym:rltrain_mocks:Reach-v0
  num_envs: 8
