total_steps: 20_000
algo: {lr: 1.0e-3}
model: {hidden_sizes: [64, 64]}
