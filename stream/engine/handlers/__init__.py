"""The handlers of control messages, one module per concern, and the evaluation of impressions.

An entry of `MESSAGE_TYPES` names its handler, which has the signature `(processor, message) -> HandlerResult`.
"""
