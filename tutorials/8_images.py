# %% [markdown]
# # From images to a graph
#
# ## The question
#
# A camera has photographed an object under four conditions: left alone, and after each of three treatments. The object
# varies in its tilt, its size and its colour, but we have only the pixels. What does each treatment change, and does
# one of those attributes drive another?
#
# We draw the images from a known system, in which the tilt causes the size and the colour is independent of both.

# %%
import matplotlib.pyplot as plt
import numpy as np

import pyro_crl
from pyro_crl import metrics, plot

# %%
truth = pyro_crl.simulate(
    3,
    rows=2000,
    weights=[[0, 1, 0], [0, 0, 0], [0, 0, 0]],
    targets=np.eye(4, 3, -1),
    scene="shape",
    measurement_noise=0.05,
)
images = dict(zip(["control", "A", "B", "C"], truth.envs.values(), strict=True))

# %% [markdown]
# Here are ten images of each condition. The conditions overlap, so one image does not show which it came from.

# %%
plt.imshow(np.vstack([np.hstack(rows[:10]) for rows in images.values()]))
plt.yticks(24 + 48 * np.arange(4), images)
plt.xticks([]);

# %% [markdown]
# ## The fit
#
# The assumptions are those of [the first tutorial](1_first_steps.py), with the camera as the mixing. A small network
# learns from half of the images to tell the conditions apart, and so reduces each image to a few numbers. The other
# half is the evidence for the targets and the graph. This takes about a minute.

# %%
post = pyro_crl.infer(images, observational="control", progress=False)
plot.graph(post);

# %% [markdown]
# ## What the latents are
#
# The mean change of each experiment mixes what it did with what followed from that. Treatment A changes both the tilt
# and the size.

# %%
plot.changes(post);

# %% [markdown]
# A strip holds the other latents at their usual values, and so shows one attribute at a time. Latent A is the tilt,
# B is the size and C is the colour. The edge from A to B thus says that the tilt drives the size.

# %%
plot.strips(post, images);

# %% [markdown]
# ## The criticism
#
# The checks are those of any fit. Here we can also compare the latents with the truth.

# %%
post.check()

# %%
true_latents = dict(zip(images, truth.latents.values(), strict=True))
print(f"MCC {metrics.mcc(post.latents, true_latents):.3f}")

# %% [markdown]
# [The manual](../docs/images.md) says how to fit folders of files, and how to use a network of your own.
