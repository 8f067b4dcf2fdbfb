"""LLVM's code generator. This file also runs as a script, which imports nothing else of ours and so starts at once."""

import sys

from llvmlite import binding


def object_code(text: str, triple: str, cpu: str, features: str) -> bytes:
    """The generators do their own unrolling and hoisting, so the passes only turn variables into registers."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    machine = binding.Target.from_triple(triple).create_target_machine(cpu, features, reloc="pic", codemodel="small")
    parsed = binding.parse_assembly(text, binding.create_context())
    parsed.data_layout = str(machine.target_data)
    parsed.verify()
    passes = binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(0)))
    return machine.emit_object(parsed)


if __name__ == "__main__":
    sys.stdout.buffer.write(object_code(sys.stdin.buffer.read().decode(), *sys.argv[1:]))
