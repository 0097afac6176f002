# %% [markdown]
# # A CRISPR screen, from raw counts to a finding
#
# ## The question
#
# Papalexi et al. knocked out 25 genes in a line of leukaemia cells, stimulated the cells with interferon γ, and read
# their transcriptomes. Which knock-outs act together, on which genes, and which do nothing?
#
# The data are from *Characterizing the molecular regulation of inhibitory immune checkpoints with multimodal
# single-cell screens*, Nature Genetics, 2021 (GEO GSE153056). We take the 299 genes that the R package `sceptre` has
# of them, as a table with a row for each cell: its `target`, `guide` and `replicate`, and then its counts. Save that
# as `screens/papalexi.csv.gz`, in the working folder or in `PYRO_CRL_DATA`. Any AnnData of raw counts works alike.

# %%
import os
import warnings
from pathlib import Path

import pandas as pd
import scanpy as sc

import pyro_crl
from pyro_crl import plot

warnings.filterwarnings("ignore", "Failed")  # infer warns of each failed check, and we will read them ourselves
cells = pd.read_csv(Path(os.environ.get("PYRO_CRL_DATA", "."), "screens/papalexi.csv.gz")).rename(index=str)
labels = ["target", "guide", "replicate"]
adata = sc.AnnData(cells.drop(columns=labels).astype("float32"), cells[labels].astype("category"))
adata

# %% [markdown]
# ## The assumptions
#
# Each knock-out changes at most one hidden variable, and perhaps a few genes directly. Some of its cells escape. Depth,
# replicates and the cell cycle vary as they do among the controls, `NT`. Nothing is normalised or chosen.
#
# ## The fit

# %%
post = pyro_crl.infer(adata, env_column="target", observational="NT", covariates=["replicate"], progress=False)
targets = pd.DataFrame(post.target_probs, post.environments, post.latent_names)
targets[targets.sum(axis=1) > 0.5].round(2)

# %% [markdown]
# The receptor's two chains, its kinase JAK2 and the transcription factor STAT1 share one latent. That is the
# interferon-γ pathway, and the fit was told nothing of it. SMAD4 has another latent. Most knock-outs have none.
#
# ## What they did

# %%
plot.effects(post);

# %% [markdown]
# The pathway's four rows are almost the same. The knock-outs at the bottom lower their own gene, and nothing else.
# Here are the surest changes after the loss of the receptor, as log₂ fold changes.

# %%
effects = post.effects().set_index(["environment", "column"])
effects.loc["IFNGR1"].nsmallest(6, "high").round(2)

# %% [markdown]
# ## Back in scanpy
#
# `annotate` adds each cell's latents, and its probability of being perturbed.

# %%
post.annotate(adata)
pathway = targets.loc["IFNGR1"].idxmax()
some = adata[adata.obs.target.isin(["NT", "IFNGR1", "JAK2", "STAT1", "IRF1", "SMAD4"])].copy()
sc.pl.violin(some, f"latent_{pathway}", groupby="target", stripplot=False, show=False);

# %% [markdown]
# Each knock-out in the pathway has two kinds of cell. About a quarter escaped, and look like controls, gene by gene.

# %%
receptor = adata[adata.obs.target.isin(["NT", "IFNGR1"])].copy()
kind = receptor.obs.perturbed.gt(0.5).map({True: "IFNGR1, perturbed", False: "IFNGR1, escaped"})
receptor.obs["kind"] = kind.where(receptor.obs.target != "NT", "NT").astype("category")
sc.pp.normalize_total(receptor)
sc.pp.log1p(receptor)
sc.pl.dotplot(receptor, post.loadings()[pathway].nsmallest(6).index, "kind", show=False);

# %% [markdown]
# ## The criticism

# %%
post.check()

# %%
post.links()

# %% [markdown]
# The targets pass their checks, and the graph does not. Its links stay near their prior of 0.5: with under 200 counts
# a cell, too little is measured of how the latents vary together. So we claim no edge.
#
# ## The finding
#
# IFNGR1, IFNGR2, JAK2 and STAT1 are one switch. Losing any of them lowers the same genes, STAT1 and JAK2 among them, so
# the pathway keeps up the expression of its own members. IRF1, which the pathway induces, lowers JAK2 as well, but
# leaves STAT1 nearly alone.

# %%
effects.effect.unstack().loc[["IFNGR1", "IFNGR2", "JAK2", "STAT1", "IRF1"], ["JAK2", "STAT1", "PSMB9"]].round(1)

# %% [markdown]
# `post.report("screen.html")` puts all of this on one page for a colleague.
# [Perturbation screens](../docs/screens.md) describes the model.
