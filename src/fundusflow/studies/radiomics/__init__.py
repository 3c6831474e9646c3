"""Which texture features differ between stages and visits, and how well do they classify?"""
