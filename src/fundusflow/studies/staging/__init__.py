"""How well does a photograph predict the stage or the prognosis?"""
