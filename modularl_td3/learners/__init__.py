"""Optimiser steps over a loss."""
