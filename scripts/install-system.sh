#!/usr/bin/env bash
# Installs the Debian or Ubuntu packages that are missing: Levelfleet's own, and any that are named.
set -euo pipefail

has_library() { PATH=$PATH:/sbin ldconfig -p | grep -F "$1" >/dev/null; }
has_package() { [ "$(dpkg-query -W -f '${db:Status-Status}' "$1" 2>/dev/null)" = installed ]; }

missing=()
command -v redis-server >/dev/null || missing+=(redis-server)
has_library libGL.so.1 || missing+=(libgl1)
has_library libglib-2.0.so.0 || missing+=(libglib2.0-0)
for package in "$@"; do
  command -v "${package/chromium-driver/chromedriver}" >/dev/null || has_package "$package" || missing+=("$package")
done
[ ${#missing[@]} -gt 0 ] || exit 0

if ! command -v apt-get >/dev/null; then
  echo "Install your system's versions of these Debian packages first: ${missing[*]}" >&2
  exit 1
fi
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
echo "Installing ${missing[*]}"
"${as_root[@]}" apt-get update -qq

# Debian would run these as open servers, at once and at each boot. Levelfleet starts its own.
services=()
for package in "${missing[@]}"; do
  case $package in redis-server | prometheus | munge | slurmctld | slurmd) services+=("$package") ;; esac
done
has_systemd() { command -v systemctl >/dev/null; }

# An install that is cut short leaves them masked.
for service in "${services[@]}"; do
  if has_systemd; then "${as_root[@]}" systemctl --quiet mask "$service"; fi
done
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
  apt-get install -y -qq --no-install-recommends "${missing[@]}"
for service in "${services[@]}"; do
  if has_systemd; then
    "${as_root[@]}" systemctl --quiet unmask "$service"
    "${as_root[@]}" systemctl --quiet disable "$service"
  else
    "${as_root[@]}" update-rc.d "$service" disable
  fi
  "${as_root[@]}" service "$service" stop >/dev/null || echo "Could not stop $service" >&2
done
