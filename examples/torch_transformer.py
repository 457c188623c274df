"""Train a small transformer layer through torch.compile, and see what was fused."""

import torch

torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(64, 4, 256, dropout=0, activation="gelu", batch_first=True)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.01)
compiled = torch.compile(layer, backend="fuser", options={"report": print})

x = torch.randn(8, 32, 64)
print("largest difference from eager:", (compiled(x) - layer(x)).abs().max().item())

for step in range(21):
    loss = torch.nn.functional.mse_loss(compiled(x), x.flip(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.3f}")
