"""Tools that say why a program gives other numbers than eager, or which of its operators a target lacks."""
