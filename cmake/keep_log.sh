# Runs a compiler command, and keeps its messages beside the object file as <object>.log.
# ptxas reports a serialised wgmma as mere information; tools/check_kernels.py looks for it there.
previous=
for argument; do
  [ "$previous" = -o ] && log=$argument.log
  previous=$argument
done
"$@" >"$log" 2>&1
status=$?
cat "$log" >&2
exit $status
