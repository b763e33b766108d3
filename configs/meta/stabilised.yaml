# The four stabilisers of Antoniou et al. 2019. Layer it on another preset or on your own settings.
algorithm: maml
multi_step_loss: true
learned_rates: true
first_order_share: 0.33
decay: cosine
