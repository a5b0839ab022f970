// Runs tasks one at a time, in the order in which they were added.

export class Queue {
  #last = Promise.resolve();

  // Gives the task's result. Its failure is the caller's, and does not hold up the next task.
  add(task) {
    const result = this.#last.then(task);
    this.#last = result.catch(() => {});
    return result;
  }
}
