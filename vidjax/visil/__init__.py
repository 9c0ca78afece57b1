"""ViSiL: video similarity, search and near-duplicate detection."""
