# Keeps Ray's autoscaler running. KubeRay never restarts this container, and gives no settings to a head that lacks it.
# The kernel may end a whole container at its memory limit, so the autoscaler is replaced before it gets there.
trap 'exit 0' TERM
while true; do
  $KUBERAY_GEN_AUTOSCALER_START_CMD &
  while used=$(ps -o rss= -p $!) && ((used < MEMORY_LIMIT_KIB * 3 / 4)); do sleep 1; done
  if kill -KILL $! 2>/dev/null; then
    echo "The autoscaler holds $((used / 1024)) MiB, so it is restarted. If that recurs, raise ray.autoscalerMemory."
  else
    echo "The autoscaler has ended, so it is restarted."
  fi
  wait
  sleep 5
done
