from runner.data.table import load_table


def load():
    return load_table('rows.csv', 'kind', categorical=['shop'])
