"""The `torch.distributed` back end that `import kps.torch` registers."""
