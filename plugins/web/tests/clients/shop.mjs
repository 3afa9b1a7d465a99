// What the clients' tests share. Two servers, HERE and THERE, have one store and one FOLDER.
import { randomUUID } from "node:crypto";
import fs from "node:fs";
import { setTimeout as sleep } from "node:timers/promises";

export const { HERE, THERE, FOLDER } = process.env;
export const PNG =
  "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg==";
export const headers = { "x-user": "ada" };

export const script = (...replies) => JSON.stringify(replies);
export const calling = (name, input = {}) => ({ call: name, with: input });
export const newName = () => randomUUID();
export const open = (gate) => fs.writeFileSync(`${FOLDER}/${gate}`, "");
export const reached = (gate) => until(() => fs.existsSync(`${FOLDER}/${gate}.reached`));
export const plain = (value) => JSON.parse(JSON.stringify(value));

export function effects() {
  return fs.existsSync(`${FOLDER}/effects`)
    ? fs.readFileSync(`${FOLDER}/effects`, "utf8").trim().split("\n")
    : [];
}

export function forgetEffects() {
  fs.rmSync(`${FOLDER}/effects`, { force: true });
}

export async function until(condition) {
  for (const giveUpAt = Date.now() + 20_000; !condition(); await sleep(5)) {
    if (Date.now() > giveUpAt) throw new Error(`Still false: ${condition}`);
  }
}
