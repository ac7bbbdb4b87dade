"""The intermediate representation: types, Graph, Program, Strategy, text form and verifier."""
