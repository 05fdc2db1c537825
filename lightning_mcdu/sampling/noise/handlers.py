"""The handlers of all intercepted torch functions."""

from lightning_mcdu.sampling.noise import attention, collectives, dropout, recurrent, untraceable

HANDLERS = dropout.HANDLERS | attention.HANDLERS | recurrent.HANDLERS | untraceable.HANDLERS | collectives.HANDLERS
