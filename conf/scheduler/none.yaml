# A constant learning rate
