// Timers, where the host grants them. Each wait is a request, so the journal holds it and a replay does not wait.

import { request } from "native";
import { defineGlobals } from "../globals.js";
import { level } from "../levels.js";

const MAX_DELAY = 2 ** 31 - 1;

const active = new Set();
let lastId = 0;

function timer(repeats) {
  return (callback, delay, ...values) => {
    if (typeof callback !== "function") throw new TypeError("A timer takes a function");
    const id = ++lastId;
    const milliseconds = Math.min(Math.max(Number(delay) || 0, 0), MAX_DELAY);
    const wait = () => request("sleep", milliseconds, "").then(fire);
    const fire = () => {
      if (!active.has(id)) return;
      if (repeats) wait();
      else active.delete(id);
      callback(...values);
    };
    active.add(id);
    wait();
    return id;
  };
}

function clear(id) {
  active.delete(id);
}

export function grantTimers() {
  const [once, repeatedly] = [timer(false), timer(true)];
  if (level() === 1) {
    return defineGlobals({ setTimeout: once, setInterval: repeatedly, clearTimeout: clear, clearInterval: clear });
  }
  // Each takes its name from its key.
  defineGlobals({
    setTimeout: (callback, delay, ...values) => once(callback, delay, ...values),
    setInterval: (callback, delay, ...values) => repeatedly(callback, delay, ...values),
    clearTimeout: (id) => clear(id),
    clearInterval: (id) => clear(id),
  });
}
