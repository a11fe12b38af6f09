/* Frees memory on a background thread, for the threads that every client waits for.
 *
 * A request may hold gigabytes, in millions of blocks. Even a small free() can be slow, since it waits for
 * the lock of the malloc arena that the block came from, and the thread that prepared a large request may be
 * holding that lock. So the engine's and the HTTP threads hand a finished request over instead. */
#pragma once

/* Has destroy(object) called soon, in the order of posting. If no thread can be started, it is called now. */
void reclaimer_post(void (*destroy)(void *object), void *object);

/* Waits until everything that was posted has been destroyed, and ends the thread until the next post. Call it
 * before freeing anything that a destructor uses. */
void reclaimer_drain(void);
