#!/usr/bin/env bash
# Runs a vidjax subcommand on every worker of a TPU slice, and again after each preemption.
#
#   ZONE=us-west4-a TYPE=v5litepod-64 RUNTIME=v2-alpha-tpuv5-lite WHEEL=dist/NAME.whl \
#     launchers/tpu.sh my-slice train --config transrank --data gs://b/k400 --workdir gs://b/runs/a
#
# See docs/guides/tpu.md.
set -u

if (($# < 2)) || [[ -z ${ZONE:-} || -z ${TYPE:-} || -z ${RUNTIME:-} || ! -f ${WHEEL:-} ]]; then
  echo "Usage: ZONE=... TYPE=... RUNTIME=... WHEEL=FILE tpu.sh NAME SUBCOMMAND [ARGUMENTS...]" >&2
  exit 2
fi
name=$1 subcommand=$2
shift 2
read -ra create_flags <<<"${CREATE_FLAGS---spot}"
max_failure_count=5
launch_id=$(date +%s)-$$ attempt_count=0

log_message() { echo "tpu.sh: $*" >&2; }
gcloud_tpus() { gcloud compute tpus "$@" --zone="$ZONE" --quiet </dev/null; }

# -tt allocates a terminal, so that a worker's command exits when its SSH connection closes.
run_on_workers() {
  gcloud_tpus tpu-vm ssh "$name" --worker=all --ssh-flag=-tt --ssh-flag=-oServerAliveInterval=30 \
    --command="$1"
}

install_wheel() {
  local wheel uv=vidjax-uv/bin/uv
  wheel=$(basename "$WHEEL")
  # PEP 668 makes Ubuntu 24.04 reject pip's --user, but not --target.
  gcloud_tpus tpu-vm scp "$WHEEL" "$name:$wheel" --worker=all &&
    run_on_workers "python3 -m pip install --upgrade --target vidjax-uv uv &&
      $uv venv --allow-existing --python 3.14 vidjax-venv &&
      $uv pip install --python vidjax-venv --reinstall-package vidjax $(printf %q "./${wheel}[tpu]")"
}

# When ssh exits with 255, gcloud repeats the command on that worker alone, where JAX would wait for
# the others. So a worker runs each attempt only once, and the final `exit` turns death by a signal
# into an exit status. The worker's shell parses the command again, so each argument is quoted.
run_subcommand() {
  local attempt_id="$launch_id-$((++attempt_count))"
  run_on_workers "grep -qsx $attempt_id vidjax-attempt && exit 1; echo $attempt_id >vidjax-attempt &&
    $(printf '%q ' vidjax-venv/bin/vidjax "$subcommand" --distributed "$@"); exit \$?"
}

print_cleanup_reminder() {
  log_message "The slice is billed until you run:"
  log_message "  gcloud compute tpus queued-resources delete $name --zone=$ZONE --force"
}
trap print_cleanup_reminder EXIT
trap 'exit 130' INT

failure_count=0
while true; do
  status=0
  state=$(gcloud_tpus queued-resources list --filter="name~/$name\$" \
    --format="value(state.state)") || state=UNREACHABLE
  case $state in
    "")
      gcloud_tpus queued-resources create "$name" --node-id="$name" --accelerator-type="$TYPE" \
        --runtime-version="$RUNTIME" ${create_flags[@]+"${create_flags[@]}"} || exit
      ;;
    ACTIVE)
      install_wheel && run_subcommand "$@" && exit
      status=$?
      ;;
    SUSPENDED) # Preempted: the VMs are deleted, and only the queued resource remains.
      failure_count=0
      gcloud_tpus queued-resources delete "$name" || status=1
      ;;
    FAILED)
      log_message "The request failed. See: gcloud compute tpus queued-resources describe $name"
      exit 1
      ;;
    UNREACHABLE) status=1 ;;
    *) log_message "Waiting, since the slice is $state." ;;
  esac
  case $status in
    0 | 143) ;;
    2 | 130) exit "$status" ;;
    *) ((++failure_count < max_failure_count)) || exit "$status" ;;
  esac
  sleep 60
done
