# Source this file. Every Python started afterwards runs under the setting in best.sh.
# The folder may be moved, and may be read-only. It needs nothing of autotune installed.

# Bash and zsh name the file that they are sourcing. Plain sh only holds it open.
read -r autotune_pid autotune_bundle </proc/self/stat
for autotune_bundle in "${BASH_SOURCE-}" "$0" /proc/"$autotune_pid"/fd/*; do
    autotune_bundle=$(readlink -f -- "$autotune_bundle") || :
    autotune_bundle=${autotune_bundle%/activate.sh}
    if [ -f "$autotune_bundle/autotune/runtime/activate/hook.py" ]; then break; fi
    autotune_bundle=
done
unset autotune_pid

case $autotune_bundle in
"")
    echo "activate.sh cannot find the bundle that it belongs to." >&2
    return 1
    ;;
*:*)
    echo "PYTHONPATH cannot hold the colon in $autotune_bundle. Move the bundle." >&2
    return 1
    ;;
esac

. "$autotune_bundle/best.sh"
export PYTHONPATH="$autotune_bundle/autotune/runtime/activate/bootstrap${PYTHONPATH:+:$PYTHONPATH}"
unset autotune_bundle AUTOTUNE_LIB_DIR
