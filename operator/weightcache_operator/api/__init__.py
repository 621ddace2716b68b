"""The WeightCache API: its types, the CRD made from them, and the names on related objects."""
