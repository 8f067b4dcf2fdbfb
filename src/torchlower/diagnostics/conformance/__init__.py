"""The conformance suite: any engine against the interpreter on the primitives, and against eager on OpInfo."""
